-- A receipt: the right to settle one request's cost, once. `used` is 1 until it is redeemed.
--
-- Stored: a string of the time of the request.
-- Expires: after `period_us`.

local shared = ...

local function load(state, _, stored, now_us)
  state.used = stored and 1 or 0
  state.taken_us = stored and struct.unpack('<I7', stored) or now_us
end

local function wait()
  return 0
end

local function save(state)
  redis.call('SET', state.key, struct.pack('<I7', state.taken_us), 'PXAT', shared.expiry(state.limit.period_us))
end

return { load = load, wait = wait, save = save }
