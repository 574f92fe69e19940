-- Decides a batch of requests, in order and at one instant. Each key is loaded once and saved once.
--
-- KEYS     one for each charge
-- ARGV[1]  the time in microseconds, or empty for Redis's own
-- ARGV[2]  doubles: for each request its number of charges, then (limit, cost, action) for each
-- ARGV[3]  the number of limits. They follow, and then one note for each charge that needs one
-- Reply    64-bit integers: (flags, remaining, retry_us, reset_us) for each charge
--
-- Every algorithm comes down to a level, `state.used`, that must stay within `limit.size`.
-- The driver raises and lowers it. An algorithm says how time lowers it, and how it is stored:
--
--   prepare(limit, now_us)              optional: derive what the other functions need
--   load(state, limit, stored, now_us)  set `used`; `stored` is the key's value, if a string
--   wait(state, level, now_us)          the time until `used` is down to `level`
--   save(state, now_us)                 write the key, with its expiry
--   keep(state, cost, note)             optional: `used` has just risen by this charge
--   refund(state, amount)               optional: `used` is about to fall; return by how much
--   release(state, note), renew(...)    for leases: return whether the lease was still held

local load_shared, algorithms = ...
local call, unpack_fields, keys, arguments = redis.call, struct.unpack, KEYS, ARGV

local TAKE, REFUND, FORCE, RELEASE = 0, 1, 2, 3 -- and RENEW, 4
local OVER, REFUSED, NEVER = 1, 2, 4
local MAX_USED = 2 ^ 47

local time, given_us = call('TIME'), tonumber(arguments[1])
local clock_us = time[1] * 1000000 + time[2]
local now_us = given_us or clock_us
-- Redis expires keys by its own clock, which may run faster than a given one.
local shared = load_shared(given_us and clock_us + 60000000 or clock_us)

local limits, loaded = {}, {}
local last_note = 3 + arguments[3]
for i = 4, last_note do
  local size, flags, letter, count, period_us = unpack_fields('<dBc1dd', arguments[i])
  local algorithm = loaded[letter] or algorithms[letter](shared)
  loaded[letter] = algorithm
  local limit = {
    algorithm = algorithm,
    size = size,
    count = count,
    period_us = period_us,
    shape = string.sub(arguments[i], 10), -- all that `load` may depend on
    count_denied = flags % 2 >= 1,
    shadow = flags % 4 >= 2,
    quota = flags % 8 >= 4,
    look_needs = flags % 16 >= 8 and 0 or 1,
    denied_cap = MAX_USED,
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

local numbers = { unpack_fields('<' .. string.rep('d', #arguments[2] / 8), arguments[2]) }
local at, done, reply, replied = 1, 0, { 0, 0, 0, 0 }, 0
local needs_of, is_over = { 0 }, { false } -- from the first pass over a request, for the second

while done < #keys do
  local count = numbers[at]

  -- Judge every charge before any is made. `asked` adds up the request's charges to one key.
  local refused, quota_over, quota_has_room = false, false, false
  for i = 1, count do
    local field, state = at + 3 * i, states[keys[done + i]]
    local limit, cost, action = limits[numbers[field - 2]], numbers[field - 1], numbers[field]
    if state.limit ~= limit then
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
    end

    local asked = action == REFUND and math.max(state.asked - cost, -state.used) or state.asked + cost
    local needs = cost > 0 and asked or asked + limit.look_needs
    local over = action == TAKE and state.used + needs > limit.size
    state.asked, needs_of[i], is_over[i] = asked, needs, over
    if over and not limit.shadow then
      quota_over, refused = quota_over or limit.quota, refused or not limit.quota
    elseif limit.quota then
      quota_has_room = true
    end
  end
  refused = refused or (quota_over and not quota_has_room)

  for i = 1, count do
    local field, state = at + 3 * i, states[keys[done + i]]
    local limit, cost, action = limits[numbers[field - 2]], numbers[field - 1], numbers[field]
    local algorithm, size, used, over, note = limit.algorithm, limit.size, state.used, is_over[i], nil
    state.asked = 0
    if algorithm.has_note then
      last_note = last_note + 1
      note = arguments[last_note]
    end

    local denied = over or (refused and action == TAKE)
    if action == TAKE or action == FORCE then
      if cost > 0 and (not denied or limit.count_denied) then
        local raised = used + cost
        if raised > size then
          local cap = denied and limit.denied_cap or MAX_USED
          raised = math.max(used, math.min(raised, cap, MAX_USED))
        end
        state.used, state.dirty = raised, true
        if algorithm.keep then
          algorithm.keep(state, cost, note)
        end
      end
    elseif action == REFUND then
      local amount = math.min(cost, used)
      if amount > 0 then
        amount = algorithm.refund and algorithm.refund(state, amount) or amount
        state.used, state.dirty = used - amount, true
      end
    else
      over = not algorithm[action == RELEASE and 'release' or 'renew'](state, note)
    end

    local flags, retry_us = refused and REFUSED or 0, 0
    used = state.used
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
        retry_us = algorithm.wait(state, size - needs, now_us)
      end
    end
    reply[replied + 1] = flags
    reply[replied + 2] = used < size and size - used or 0
    reply[replied + 3] = retry_us
    replied = replied + 4
    reply[replied] = algorithm.wait(state, 0, now_us)
  end

  at, done = at + 1 + 3 * count, done + count
end

for i = 1, key_count do
  local state = states[distinct[i]]
  if state.dirty then
    save(state)
  end
end
return struct.pack('<' .. string.rep('i8', replied), unpack(reply))
