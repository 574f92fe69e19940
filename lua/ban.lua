-- A ban, which the driver places on a key that goes over a limit with `block_for`.
-- `used` is 1 while it lasts.
--
-- Stored: a string of its end.
-- Expires: at its end.

local shared = ...

local function load(state, limit, stored, now_us)
  local end_us = stored and struct.unpack('<I7', stored) or 0
  if end_us > now_us then
    -- It gets shorter if `block_for` did, or if the clock stepped back.
    state.used, state.end_us = 1, math.min(end_us, now_us + limit.period_us)
    state.dirty = state.end_us < end_us
  end
end

local function place(state, now_us)
  state.used, state.end_us, state.dirty = 1, now_us + state.limit.period_us, true
end

local function save(state, now_us)
  redis.call('SET', state.key, struct.pack('<I7', state.end_us), 'PXAT', shared.expiry(state.end_us - now_us))
end

return { load = load, place = place, save = save }
