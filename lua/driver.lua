-- Decides a batch of requests, in order and at one instant. Each key is loaded once and saved once.
--
-- sources    gives another file, as a function, by its name; an algorithm's name is its letter
-- modules    the files that have been loaded, with shared.lua among them
-- keys       for each request: one for each charge, and then those that extras.lua lists
-- requests   doubles. For each request: the place of its plan in ARGV, a cost for each charge,
--            and then the places of the notes that extras.lua lists
-- A plan     for each charge: its action, its limit, and how many limits lie beneath that one.
--            Those follow at once (see layers.lua)
-- Reply      64-bit integers: (flags, remaining, wait_us, reset_us, delay_us) for each charge.
--            charges.py says what they mean
--
-- Every algorithm comes down to a level, `state.used`, that must stay within `limit.size`.
-- The driver raises and lowers it. An algorithm says how time lowers it, and how it is stored:
--
--   prepare(limit, now_us)              optional: derive what the other functions need
--   load(state, limit, stored, now_us)  set `used`; `stored` is the key's value, if a string
--   wait(state, level, now_us)          the time until `used` is down to `level`
--   save(state, now_us)                 write the key, with its expiry
--   keep(state, cost, note)             optional: `used` has just risen by this charge
--   refund(state, amount, taken_us, now_us)
--                                       for rates: `used` is about to fall; return by how much
--   inherit(state, view, lower)         for rates: see layers.lua
--   delay(state, ahead, note)           optional: the wait for a turn, and its excess
--   release(state, note), renew(...)    for leases: return whether the lease was still held

local sources, modules, keys, requests, now_us = ...
local call, unpack_fields = redis.call, struct.unpack

local TAKE = 0
local OVER, REFUSED, NEVER, NO_ROOM = 1, 2, 4, 16
local MAX_USED = 2 ^ 47

local numbers = { unpack_fields('<' .. string.rep('d', #requests / 8), requests) }
local limits, plans = {}, {}
local states, state_of_key = {}, { unpack(keys) } -- A copy gives the table its size at once.
local reply, replied = { 0, 0, 0, 0, 0 }, 0
local needs_of, is_over = { 0 }, { false } -- `judge` leaves these for `apply`, by charge.

-- Redis keeps nothing from one call to the next, so a call loads only the files that it needs.
local function module(name)
  modules[name] = modules[name] or sources(name)(modules.shared, module)
  return modules[name]
end

local function read_limit(packed)
  local size, block_us, flags, letter, role, count, period_us, rest = unpack_fields('<ddBc1Bdd', packed)
  local algorithm = module(letter)
  local limit = {
    packed = packed,
    rest = rest, -- An algorithm's own settings start at this place in `packed`.
    algorithm = algorithm,
    wait = algorithm.wait,
    keep = algorithm.keep or false,
    size = size,
    count = count,
    period_us = period_us,
    block_us = block_us,
    count_denied = flags % 2 >= 1,
    shadow = flags % 4 >= 2,
    quota = flags % 8 >= 4,
    look_needs = flags % 16 >= 8 and 0 or 1,
    denied_cap = MAX_USED,
  }
  if flags >= 16 or role > 0 then
    limit.provisional, limit.inherits, limit.bans_grow = flags % 32 >= 16, flags % 64 >= 32, flags >= 64
    limit.follows, limit.read_only = role % 2 >= 1, role % 4 >= 2
    limit.has_cases, limit.has_start_day = role % 8 >= 4, role % 16 >= 8
    limit.pausable, limit.on_standby, limit.is_closed = role % 32 >= 16, role % 64 >= 32, role >= 64
  end
  if algorithm.prepare then
    algorithm.prepare(limit, now_us)
  end
  limits[packed] = limit
  return limit
end

-- A plan is a list of limits. `details` has more on those whose charges are not plain takes.
local function read_plan(place)
  local text, plan, at = ARGV[place], { details = false }, 1
  while at <= #text do
    local action, packed, depth
    action, packed, depth, at = unpack_fields('<BBc0B', text, at)
    local limit = limits[packed] or read_limit(packed)
    plan[#plan + 1] = limit
    local is_plain = not (limit.block_us > 0 or limit.pausable or limit.is_closed or limit.algorithm.has_note)
    if action ~= TAKE or depth > 0 or not is_plain then
      local beneath = {}
      for i = 1, depth do
        packed, at = unpack_fields('Bc0', text, at)
        beneath[i] = limits[packed] or read_limit(packed)
      end
      plan.details = plan.details or {}
      plan.details[#plan] = { action = action, beneath = beneath }
    end
  end
  plans[place] = plan
  return plan
end

local function fetch_states()
  local keys, state_of_key, by_key, distinct, count = keys, state_of_key, {}, {}, 0
  for i = 1, #keys do
    local key = keys[i]
    local state = by_key[key]
    if not state then
      state = { key = key, stored = false, limit = false, used = 0, asked = 0, dirty = false }
      count = count + 1
      by_key[key], distinct[count], states[count] = state, key, state
    end
    state_of_key[i] = state
  end
  local values = call('MGET', unpack(distinct))
  for i = 1, count do
    if values[i] then
      states[i].stored = values[i]
    end
  end
end

local function save(state)
  local limit = state.limit
  -- A semaphore drops ended leases as it is loaded, so its sum must always be saved.
  if limit.read_only and not limit.algorithm.release then
    return
  elseif state.used > 0 then
    limit.algorithm.save(state, now_us)
  else
    call('UNLINK', state.key)
  end
end

-- Leaves a key as a new call would find it.
local function close(state)
  if state.dirty then
    save(state)
  end
  state.limit, state.used, state.dirty, state.stored = false, 0, false, call('MGET', state.key)[1]
  state.shows_less, state.was_in_debt = nil, nil
end

local function open(state, limit)
  if state.limit then
    -- The settings that `load` may depend on start at the 18th byte.
    if string.sub(state.limit.packed, 18) == string.sub(limit.packed, 18) then
      return
    end
    close(state) -- The rule has changed within this batch.
  end
  state.limit = limit
  limit.algorithm.load(state, limit, state.stored, now_us)
end

-- Raises the level by a cost, but past the limit's size only as far as `cap`.
local function raise(state, limit, cost, cap, note)
  local used = state.used
  local raised = used + cost
  if raised > limit.size then
    cost = math.min(cost, MAX_USED - used)
    raised = math.max(used, math.min(used + cost, cap))
  end
  state.used, state.dirty = raised, true
  if limit.keep then
    limit.keep(state, cost, note)
  end
end

-- Judges every charge before any is made, and returns whether the request is refused.
local function judge(plan, at, last_key, extras)
  local refused, quota_over, quota_has_room = false, false, false
  for i = 1, #plan do
    local limit, state, cost = plan[i], state_of_key[last_key + i], numbers[at + i]
    if state.limit ~= limit then
      open(state, limit)
    end
    local asked = state.asked + cost -- It adds up the request's charges to one key.
    local needs = cost > 0 and asked or asked + limit.look_needs
    local over = state.used + needs > limit.size
    state.asked = asked
    if extras and extras[i] then
      over = extras.judge(extras[i], over)
    end
    needs_of[i], is_over[i] = needs, over
    if over and not limit.shadow then
      quota_over, refused = quota_over or limit.quota, refused or not limit.quota
    elseif limit.quota then
      quota_has_room = true
    end
  end
  return refused or (quota_over and not quota_has_room)
end

-- Returns the flags of a take that found no room or was refused with its request, and its wait.
local function deny(state, limit, needs, over)
  local used, size = state.used, limit.size
  -- If the limit was made stricter, its key must not expire on the old schedule.
  if over and used > 0 and not state.shows_less then
    state.dirty = true
  end
  if needs > size then
    return over and OVER + NEVER or NEVER, 0
  end
  return over and OVER or 0, used + needs > size and limit.wait(state, size - needs, now_us) or 0
end

-- Makes the charges, and adds their outcomes to the reply.
local function apply(plan, at, last_key, extras, refused)
  local reply, last, now_us = reply, replied, now_us -- Locals are read faster than upvalues.
  for i = 1, #plan do
    local limit, state, cost = plan[i], state_of_key[last_key + i], numbers[at + i]
    local extra, over = extras and extras[i], is_over[i]
    local denied, flags, wait_us, delay_us = over or refused, 0, 0, 0
    state.asked = 0
    if extra and extra.action ~= TAKE then
      denied, flags = false, extras.adjust(extra, over, refused) and OVER or 0
    elseif cost > 0 and (not denied or limit.count_denied) then
      if denied or limit.keep then
        raise(state, limit, cost, denied and limit.denied_cap or MAX_USED, extra and extra.note)
      else -- It fits, so there is nothing more to it.
        state.used, state.dirty = state.used + cost, true
      end
    end

    local used, wait = state.used, limit.wait
    local left, reset_us = limit.size - used, wait(state, 0, now_us)
    if denied then
      flags, wait_us = deny(state, limit, needs_of[i], over)
    elseif used > 0 and limit.period_us > 0 then
      local level = (left > 0 and used or limit.size) - 1
      wait_us = level > 0 and wait(state, level, now_us) or reset_us
    end
    if refused then
      flags = flags + REFUSED
    end
    if left < 0 and not limit.read_only then
      left = 0
    end
    if extra then
      if extra.action == TAKE then
        flags, left, wait_us, reset_us, delay_us = extras.finish(extra, denied, flags, left, wait_us, reset_us)
      end
      flags = extra.has_no_room and flags + NO_ROOM or flags
    end
    reply[last + 1] = flags
    reply[last + 2] = left
    reply[last + 3] = wait_us
    reply[last + 4] = reset_us
    last = last + 5
    reply[last] = delay_us
  end
  replied = last
end

fetch_states()
local at, last_key, read_extras = 1, 0, nil
while last_key < #keys do
  local plan = plans[numbers[at]] or read_plan(numbers[at])
  local extras, next_at, next_key = false, at + #plan, last_key + #plan
  if plan.details then
    read_extras = read_extras
      or module('extras')(numbers, state_of_key, { open = open, close = close, raise = raise }, now_us)
    extras, next_at, next_key = read_extras(plan, at, last_key)
  end
  apply(plan, at, last_key, extras, judge(plan, at, last_key, extras))
  at, last_key = next_at + 1, next_key
end
for i = 1, #states do
  if states[i].dirty then
    save(states[i])
  end
end
return struct.pack('<' .. string.rep('i8', replied), unpack(reply))
