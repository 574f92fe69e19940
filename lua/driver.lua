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

local shared, algorithms = ...
local call, MAX_USED = redis.call, shared.MAX_USED

local TAKE, REFUND, FORCE, RELEASE = 0, 1, 2, 3 -- and RENEW, 4
local OVER, REFUSED, NEVER = 1, 2, 4

local now_us = tonumber(ARGV[1])
if now_us then
  -- Redis expires keys by its own clock, which may run ahead of a given one.
  shared.grace_ms = 60000
else
  local time = call('TIME')
  now_us = time[1] * 1000000 + time[2]
end

local loaded = {}

local function read_limit(packed)
  local size, flags, letter, count, period_us = struct.unpack('<dBc1dd', packed)
  local algorithm = loaded[letter] or algorithms[letter](shared)
  loaded[letter] = algorithm
  local limit = {
    algorithm = algorithm,
    size = size,
    count = count,
    period_us = period_us,
    shape = string.sub(packed, 10), -- all that `load` may depend on
    count_denied = flags % 2 >= 1,
    shadow = flags % 4 >= 2,
    quota = flags % 8 >= 4,
    look_needs = flags % 16 >= 8 and 0 or 1,
    denied_cap = MAX_USED,
  }
  if algorithm.prepare then
    algorithm.prepare(limit, now_us)
  end
  return limit
end

local limits = {}
local last_note = 3 + ARGV[3]
for i = 4, last_note do
  limits[i - 3] = read_limit(ARGV[i])
end

local function save(state)
  if state.used > 0 then
    state.limit.algorithm.save(state, now_us)
  else
    call('UNLINK', state.key)
  end
end

-- The rule changed within this batch: act as if a new call began here.
local function reload(state, limit)
  if state.dirty then
    save(state)
  end
  state.limit, state.used, state.dirty = limit, 0, false
  limit.algorithm.load(state, limit, call('MGET', state.key)[1], now_us)
end

local keys = KEYS
local states, distinct, distinct_count = {}, {}, 0
for i = 1, #keys do
  local key = keys[i]
  if not states[key] then
    distinct_count = distinct_count + 1
    distinct[distinct_count] = key
    states[key] = { key = key, limit = false, used = 0, asked = 0, dirty = false, value = distinct_count }
  end
end
local values = distinct_count > 0 and call('MGET', unpack(distinct))

local numbers = { struct.unpack('<' .. string.rep('d', #ARGV[2] / 8), ARGV[2]) }
local reply = {}

-- Finds which charges are over their limit, and returns whether that refuses the request.
-- `asked` adds up the request's charges to one key. Until `apply`, the reply holds whether
-- each charge is over, and the room that it needs.
local function judge(at, first, last)
  local refused, quota_over, quota_has_room = false, false, false
  for i = first, last do
    local limit, cost, action = limits[numbers[at + 1]], numbers[at + 2], numbers[at + 3]
    at = at + 3
    local state = states[keys[i]]
    if not state.limit then
      state.limit = limit
      limit.algorithm.load(state, limit, values[state.value], now_us)
    elseif state.limit.shape ~= limit.shape then
      reload(state, limit)
    end

    local flags, needs = 0, 0
    if action == REFUND then
      state.asked = math.max(state.asked - cost, -state.used)
    else
      state.asked = state.asked + cost
    end
    if action == TAKE then
      needs = cost > 0 and state.asked or state.asked + limit.look_needs
      if state.used + needs > limit.size then
        flags = OVER
      end
    end
    if flags == OVER and not limit.shadow then
      quota_over, refused = quota_over or limit.quota, refused or not limit.quota
    elseif limit.quota then
      quota_has_room = true
    end
    i = i * 4
    reply[i - 3], reply[i - 2], reply[i - 1], reply[i] = flags, 0, needs, 0
  end
  return refused or (quota_over and not quota_has_room)
end

local function apply(at, first, last, refused)
  for i = first, last do
    local limit, cost, action = limits[numbers[at + 1]], numbers[at + 2], numbers[at + 3]
    at = at + 3
    local state, algorithm, size = states[keys[i]], limit.algorithm, limit.size
    i = i * 4
    local flags, needs, used, note = reply[i - 3], reply[i - 1], state.used, nil
    state.asked = 0
    if algorithm.has_note then
      last_note = last_note + 1
      note = ARGV[last_note]
    end

    local denied = action == TAKE and (refused or flags == OVER)
    if action == TAKE or action == FORCE then
      if cost > 0 and (limit.count_denied or not denied) then
        local raised = used + cost
        if raised > size then
          raised = math.min(raised, MAX_USED, denied and math.max(used, limit.denied_cap) or raised)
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
    elseif not algorithm[action == RELEASE and 'release' or 'renew'](state, note) then
      flags = OVER
    end

    used = state.used
    local retry_us = 0
    if denied then
      -- If the limit was made stricter, its key must not expire on the old schedule.
      state.dirty = state.dirty or (flags == OVER and used > 0)
      if needs > size then
        flags = flags + NEVER
      elseif used + needs > size then
        retry_us = algorithm.wait(state, size - needs, now_us)
      end
    end
    reply[i - 3] = refused and flags + REFUSED or flags
    reply[i - 2] = used < size and size - used or 0
    reply[i - 1] = retry_us
    reply[i] = algorithm.wait(state, 0, now_us)
  end
end

local at, done = 1, 0
while done < #keys do
  local count = numbers[at]
  apply(at, done + 1, done + count, judge(at, done + 1, done + count))
  at, done = at + 1 + 3 * count, done + count
end

for i = 1, distinct_count do
  local state = states[distinct[i]]
  if state.dirty then
    save(state)
  end
end
return struct.pack('<' .. string.rep('i8', #reply), unpack(reply))
