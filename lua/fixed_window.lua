-- Fixed window: a count that starts again every `period_us`, aligned to the Unix epoch, or at
-- the calendar boundaries that come at `limit.rest`.
--
-- Stored: a string of the window's end, in milliseconds, and the count. One more byte marks a
-- count that was kept beneath an override.
-- Expires: at the window's end.

local shared = ...
local expiry = shared.expiry
local call, pack, unpack = redis.call, struct.pack, struct.unpack
local STORED, STORED_SIZE, FOLLOWS = '<I6I6', 12, 'f'

local function prepare(limit, now_us)
  local period_us = limit.period_us
  local start_us = now_us - now_us % period_us
  limit.start_us, limit.end_us, limit.next_end_us = start_us, start_us + period_us, start_us + 2 * period_us
  for at = limit.rest, #limit.packed - 23, 8 do
    local from_us, to_us, next_us = unpack('<ddd', limit.packed, at)
    if from_us <= now_us and now_us < to_us then
      limit.start_us, limit.end_us, limit.next_end_us = from_us, to_us, next_us
    end
  end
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
  if limit.read_only then
    state.end_us = end_us -- Whoever looks may not know on which day this caller's month starts.
  elseif end_us ~= limit.end_us then
    -- The clock stepped back, or the period or the start day changed. The count stands, but at most
    -- through the next window. A later start day does not put the end off, since callers that
    -- disagree about the day would then do so for ever.
    if end_us > limit.end_us or limit.has_start_day then
      state.end_us = math.min(end_us, limit.next_end_us)
    end
    state.dirty = end_us ~= state.end_us
  end
end

-- Use in a longer window may lie before this one, so a layer takes over only what surely does not.
local function inherit(state, view, lower)
  local is_within = lower.limit.period_us < state.limit.period_us or view.expires_us == state.limit.end_us
  if view.used > state.used and #lower.stored == STORED_SIZE and is_within then
    state.used, state.dirty, lower.dirty = view.used, true, true
  end
end

local function refund(state, amount, taken_us)
  if taken_us and taken_us < state.limit.start_us then
    return 0 -- it was charged to an earlier window
  elseif amount == state.used then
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
  if state.limit.follows then
    stored = stored .. FOLLOWS
  end
  if end_us == state.expires_us and #stored == #state.stored then
    call('SETRANGE', state.key, '0', stored) -- in place, which keeps the expiry
  else
    call('SET', state.key, stored, 'PXAT', expiry(end_us - now_us))
  end
end

return { prepare = prepare, load = load, inherit = inherit, refund = refund, wait = wait, save = save }
