-- Fixed window: a count that starts again every `period_us`, aligned to the Unix epoch.
--
-- Stored: a string of the window's end, in milliseconds, and the count.
-- Expires: at the window's end.

local shared = ...
local expiry = shared.expiry
local call, pack, unpack = redis.call, struct.pack, struct.unpack
local STORED = '<I6I6'

local function prepare(limit, now_us)
  limit.end_us = now_us - now_us % limit.period_us + limit.period_us
  limit.next_end_us = limit.end_us + limit.period_us
end

local function load(state, limit, stored, now_us)
  state.end_us, state.expires_us = limit.end_us, false
  if not stored then
    return
  end
  local end_ms, used = unpack(STORED, stored)
  local end_us = end_ms * 1000
  if end_us <= now_us then
    return
  end
  state.used, state.expires_us = used, end_us
  if end_us ~= limit.end_us then
    -- The clock stepped back or the period changed. The count stands, but at most through
    -- the next window.
    if end_us > limit.end_us then
      state.end_us = math.min(end_us, limit.next_end_us)
    end
    state.dirty = end_us ~= state.end_us
  end
end

local function refund(state, amount)
  if amount == state.used then
    state.end_us = state.limit.end_us
  end
  return amount
end

local function wait(state, _, now_us)
  return state.end_us - now_us
end

local function save(state, now_us)
  local end_us = state.end_us
  local stored = pack(STORED, end_us / 1000, state.used)
  if end_us == state.expires_us then
    call('SETRANGE', state.key, '0', stored) -- in place, which keeps the expiry
  else
    call('SET', state.key, stored, 'PXAT', expiry(end_us - now_us))
  end
end

return { prepare = prepare, load = load, refund = refund, wait = wait, save = save }
