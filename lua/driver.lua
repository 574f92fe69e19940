-- Decides a batch of requests, in order and at one instant. Each key is loaded once and saved once.
--
-- KEYS     one for each charge, and after it one for its ban if it takes from a limit that bans
-- ARGV[1]  the time in microseconds, or empty for Redis's own. For a replay, `@` and then doubles:
--          the time from which to count expiries, and each request's time, none before the last
-- ARGV[2]  doubles: for each request its number of charges, then (limit, cost, action) for each
-- ARGV[3]  the number of limits. They follow, and then one note for each charge that needs one
-- Reply    64-bit integers: (flags, remaining, wait_us, reset_us) for each charge. The wait is
--          until a retry would pass or, if the request passes, until its turn. A last four
--          have the time
--
-- A negative action is a refund of what was taken at that time, negated.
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
--   delay(state, ahead, note)           optional: the wait for a turn, and its excess
--   release(state, note), renew(...)    for leases: return whether the lease was still held

local load_shared, algorithms = ...
local call, unpack_fields, keys, arguments = redis.call, struct.unpack, KEYS, ARGV

local TAKE, REFUND, FORCE, REDEEM, RELEASE = 0, 1, 2, 3, 4 -- and RENEW, 5
local OVER, REFUSED, NEVER, BANNED = 1, 2, 4, 8
local MAX_USED = 2 ^ 47

local time, given_us = call('TIME'), tonumber(arguments[1])
local clock_us = time[1] * 1000000 + time[2]
local now_us = given_us or clock_us
-- Redis expires keys by its own clock, which may run faster than a given one.
local times = not given_us and arguments[1] ~= '' and arguments[1]
local shared = load_shared(times and unpack_fields('<d', times, 2) or given_us and clock_us + 60000000 or clock_us)

local loaded = {}
local function algorithm_named(letter)
  loaded[letter] = loaded[letter] or algorithms[letter](shared, algorithm_named)
  return loaded[letter]
end

local limits = {}
local last_note = 3 + arguments[3]
for i = 4, last_note do
  local size, block_us, flags, letter, count, period_us, rest = unpack_fields('<ddBc1dd', arguments[i])
  local algorithm = algorithm_named(letter)
  local limit = {
    algorithm = algorithm,
    size = size,
    count = count,
    period_us = period_us,
    rest = string.sub(arguments[i], rest),
    shape = string.sub(arguments[i], 18), -- all that `load` may depend on
    ban = block_us > 0 and { algorithm = algorithm_named('b'), period_us = block_us, shape = block_us },
    count_denied = flags % 2 >= 1,
    shadow = flags % 4 >= 2,
    quota = flags % 8 >= 4,
    look_needs = flags % 16 >= 8 and 0 or 1,
    denied_cap = MAX_USED,
    has_extras = block_us > 0 or algorithm.has_note,
  }
  if algorithm.prepare then
    algorithm.prepare(limit, now_us)
  end
  limits[i - 3] = limit
end

local function save(state)
  if state.used > 0 then
    state.limit.algorithm.save(state, now_us)
  else
    call('UNLINK', state.key)
  end
end

local states, distinct, key_count = {}, {}, 0
for i = 1, #keys do
  local key = keys[i]
  if not states[key] then
    key_count = key_count + 1
    distinct[key_count] = key
    states[key] = { key = key, place = key_count, limit = false, used = 0, asked = 0, dirty = false }
  end
end
local values = key_count > 0 and call('MGET', unpack(distinct))

local function open(state, limit)
  if not state.limit then
    state.limit = limit
    limit.algorithm.load(state, limit, values[state.place], now_us)
  elseif state.limit.shape ~= limit.shape then
    -- The rule changed within this batch: act as if a new call began here.
    if state.dirty then
      save(state)
    end
    state.limit, state.used, state.dirty = limit, 0, false
    limit.algorithm.load(state, limit, call('MGET', state.key)[1], now_us)
  end
  return state
end

-- Notes, delays and bans, which most limits have none of. Returns whether they refuse.
local function judge_extras(extras, limit, state, cost, action)
  if action ~= TAKE then
    return false
  end
  extras.strikes = cost > 0 and state.asked <= limit.size and state.used + state.asked > limit.size
  if limit.algorithm.delay and cost > 0 then
    extras.ahead = state.asked - cost
    extras.delay_us, extras.late_us = limit.algorithm.delay(state, extras.ahead, extras.note)
  end
  return (extras.ban and extras.ban.used > 0) or extras.late_us > 0
end

-- Returns the charge's wait, and how long its ban lasts.
local function apply_extras(extras, limit, state, denied, wait_us)
  if extras.ahead and denied then
    wait_us = math.max(wait_us, (select(2, limit.algorithm.delay(state, extras.ahead, extras.note))))
  elseif extras.ahead then
    wait_us = extras.delay_us
  end
  local ban = extras.ban
  if ban and ban.used == 0 and extras.strikes then
    ban.limit.algorithm.place(ban, now_us)
  end
  local banned_us = ban and ban.used > 0 and ban.end_us - now_us or 0
  return math.max(wait_us, banned_us), banned_us
end

local numbers = { unpack_fields('<' .. string.rep('d', #arguments[2] / 8), arguments[2]) }
local at, last_key, reply, replied = 1, 0, { 0, 0, 0, 0 }, 0
-- From the first pass over a request, for the second.
local state_of, needs_of, is_over, extras_of = { false }, { 0 }, { false }, { false }

-- In a replay, act as if a new call began whenever the time changes.
local advance
if times then
  local next_time, first_open = 10, 1
  setmetatable(values or {}, { __index = function(_, place) return call('MGET', distinct[place])[1] end })
  function advance(field, count, used_keys)
    local time_us
    time_us, next_time = unpack_fields('<d', times, next_time)
    if time_us ~= now_us then
      for i = first_open, used_keys do
        local state = states[keys[i]]
        if state.dirty then
          save(state)
        end
        values[state.place] = nil
        states[state.key] = { key = state.key, place = state.place, limit = false, used = 0, asked = 0, dirty = false }
      end
      now_us, first_open = time_us, used_keys + 1
    end
    for i = 1, count do
      local limit = limits[numbers[field + 3 * i - 2]]
      if limit.algorithm.prepare then
        limit.algorithm.prepare(limit, now_us)
      end
    end
  end
end

while last_key < #keys do
  local count = numbers[at]
  if advance then
    advance(at, count, last_key)
  end

  -- Judge every charge before any is made. `asked` adds up the request's charges to one key.
  local refused, quota_over, quota_has_room, receipt = false, false, false, nil
  for i = 1, count do
    last_key = last_key + 1
    local field, state = at + 3 * i, states[keys[last_key]]
    local limit, cost, action = limits[numbers[field - 2]], numbers[field - 1], numbers[field]
    action = action < 0 and REFUND or action
    if state.limit ~= limit then
      open(state, limit)
    end

    local asked = action == REFUND and math.max(state.asked - cost, -state.used) or state.asked + cost
    local needs = cost > 0 and asked or asked + limit.look_needs
    local over, extras = action == TAKE and state.used + needs > limit.size, false
    state.asked = asked
    if action == REDEEM then
      receipt, over = state, state.used == 0
    elseif limit.has_extras then
      extras = { late_us = 0, note = false, ban = false, strikes = false }
      if limit.algorithm.has_note then
        last_note = last_note + 1
        extras.note = arguments[last_note]
      end
      if limit.ban and action == TAKE then
        last_key = last_key + 1
        extras.ban = open(states[keys[last_key]], limit.ban)
      end
      over = judge_extras(extras, limit, state, cost, action) or over
    end
    state_of[i], needs_of[i], is_over[i], extras_of[i] = state, needs, over, extras
    if over and not limit.shadow then
      quota_over, refused = quota_over or limit.quota, refused or not limit.quota
    elseif limit.quota then
      quota_has_room = true
    end
  end
  refused = refused or (quota_over and not quota_has_room)

  for i = 1, count do
    local field, state, over, extras = at + 3 * i, state_of[i], is_over[i], extras_of[i]
    local limit, cost, action = limits[numbers[field - 2]], numbers[field - 1], numbers[field]
    local algorithm, size, used = limit.algorithm, limit.size, state.used
    state.asked = 0

    local denied = action == TAKE and (over or refused)
    if receipt and refused then
      cost = 0 -- it has been settled before
    end
    if action == TAKE or action == FORCE then
      if cost > 0 and (not denied or limit.count_denied) then
        local raised = used + cost
        if raised > size then
          cost = math.min(cost, MAX_USED - used)
          raised = math.max(used, math.min(used + cost, denied and limit.denied_cap or MAX_USED))
        end
        state.used, state.dirty = raised, true
        if algorithm.keep then
          algorithm.keep(state, cost, extras and extras.note)
        end
      end
    elseif action == REFUND or action < 0 then
      local taken_us = action < 0 and -action or (receipt and receipt.taken_us)
      local amount = math.min(cost, used)
      if amount > 0 then
        amount = algorithm.refund(state, amount, taken_us, now_us)
        state.used, state.dirty = used - amount, true
      end
    elseif action == REDEEM then
      state.used, state.dirty = 0, true
    else
      over = not algorithm[action == RELEASE and 'release' or 'renew'](state, extras.note)
    end

    used = state.used
    local flags, left = refused and REFUSED or 0, used < size and size - used or 0
    local wait_us, reset_us = 0, algorithm.wait(state, 0, now_us)
    if over then
      flags = flags + OVER
      -- If the limit was made stricter, its key must not expire on the old schedule.
      state.dirty = state.dirty or (denied and used > 0)
    end
    if denied then
      local needs = needs_of[i]
      if needs > size then
        flags = flags + NEVER
      elseif used + needs > size then
        wait_us = algorithm.wait(state, size - needs, now_us)
      end
    end
    if extras then
      local banned_us
      wait_us, banned_us = apply_extras(extras, limit, state, denied, wait_us)
      if banned_us > 0 then
        flags, left, reset_us = flags + BANNED, 0, math.max(reset_us, banned_us)
      end
    end
    reply[replied + 1] = flags
    reply[replied + 2] = left
    reply[replied + 3] = wait_us
    replied = replied + 4
    reply[replied] = reset_us
  end

  at = at + 1 + 3 * count
end

for i = 1, key_count do
  local state = states[distinct[i]]
  if state.dirty then
    save(state)
  end
end
reply[replied + 1], reply[replied + 2], reply[replied + 3], reply[replied + 4] = now_us, 0, 0, 0
return struct.pack('<' .. string.rep('i8', replied + 4), unpack(reply))
