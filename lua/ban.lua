-- A ban, which is placed on a key that goes over a limit with `block_for`, and a pause, which
-- a caller asks for. The key is refused until both have ended.
--
-- On a cluster, a cross-slot request takes its cost before its verdict is known, and may give it
-- back. Such a cost is pending, and must not get anyone banned. So a request that finds the limit
-- full only by pending costs leaves a suspicion, which is judged as those costs become final.
-- A cost whose request got no verdict at all starts a grace time, in which nobody is banned.
--
-- If bans grow, `state.lengths` has their lengths as doubles. Earlier bans are then remembered until
-- twice the last length has passed without one.
--
-- Stored: a string of the ban's end. If there is more to keep, it follows: the pending cost, its
-- end, the cost under suspicion, the end of the grace time, the number of bans, and when that ends.
-- The end of a pause comes last, if there is one.
-- Expires: at the last of those ends. `used` is 1 until then.

local shared = ...
local BAN, BAN_SIZE, FULL, FULL_SIZE = '<I7', 7, '<I7I6I7I6I7BI7', 41
local PENDING_US = 10e6 -- An instance that has said no more by then has died.

local function last_end_us(state)
  local pending_end_us = state.pending > 0 and state.pending_end_us or 0
  return math.max(state.end_us, pending_end_us, state.grace_end_us, state.history_end_us, state.pause_end_us)
end

local function changed(state, now_us)
  state.used, state.dirty = last_end_us(state) > now_us and 1 or 0, true
end

local function load(state, limit, stored, now_us)
  state.end_us, state.pending, state.pending_end_us, state.suspected, state.grace_end_us = 0, 0, 0, 0, 0
  state.earlier, state.history_end_us, state.pause_end_us = 0, 0, 0
  if not stored then
    return
  end
  local end_us = struct.unpack(BAN, stored)
  if end_us > now_us then
    -- It gets shorter if `block_for` did, or if the clock stepped back.
    state.used, state.end_us = 1, math.min(end_us, now_us + limit.period_us)
    state.dirty = state.end_us < end_us
  end
  if #stored > BAN_SIZE then
    local _, pending, pending_end_us, suspected, grace_end_us, earlier, history_end_us = struct.unpack(FULL, stored)
    state.grace_end_us = grace_end_us
    if history_end_us > now_us then
      state.earlier, state.history_end_us = earlier, history_end_us
    end
    if pending_end_us > now_us then
      state.pending, state.pending_end_us, state.suspected = pending, pending_end_us, suspected
    end
  end
  if #stored > FULL_SIZE then
    state.pause_end_us = struct.unpack(BAN, stored, FULL_SIZE + 1)
  end
end

local function place(state, now_us)
  if state.end_us <= now_us and state.grace_end_us <= now_us then
    local lengths = state.lengths
    state.end_us = now_us + state.limit.period_us
    if lengths then
      state.earlier = math.min(state.earlier + 1, #lengths / 8)
      state.end_us = now_us + struct.unpack('<d', lengths, 8 * state.earlier - 7)
      state.history_end_us = state.end_us + 2 * struct.unpack('<d', lengths, #lengths - 7)
    end
    changed(state, now_us)
  end
end

-- A request has asked for `asked`, which is `excess` more than the limit had left.
local function strike(state, asked, excess, now_us)
  if state.limit.period_us == 0 then
    return -- The limit has this key only for its pauses.
  elseif excess > state.pending then
    place(state, now_us)
  elseif state.suspected == 0 or asked < state.suspected then
    state.suspected = asked
    changed(state, now_us)
  end
end

local function pause(state, length_us, now_us)
  if now_us + length_us > state.pause_end_us then
    state.pause_end_us = now_us + length_us
    changed(state, now_us)
  end
end

local function add_pending(state, cost, now_us)
  state.pending, state.pending_end_us = state.pending + cost, now_us + PENDING_US
  changed(state, now_us)
end

local function remove_pending(state, cost, now_us)
  state.pending = math.max(state.pending - cost, 0)
  if state.pending == 0 then
    state.suspected = 0
  end
  changed(state, now_us)
end

-- A pending cost has been kept or given back, which leaves the limit with `room`.
local function confirm(state, cost, room, now_us)
  local suspected = state.suspected
  remove_pending(state, cost, now_us)
  if suspected > 0 and suspected > room + state.pending then
    place(state, now_us)
  end
end

-- A pending cost stays counted, for `lasts_us` at most, although its request got no verdict.
local function abandon(state, cost, lasts_us, now_us)
  state.grace_end_us = math.max(state.grace_end_us, now_us + lasts_us)
  remove_pending(state, cost, now_us)
end

local function save(state, now_us)
  local stored, end_us = struct.pack(BAN, state.end_us), last_end_us(state)
  if end_us > state.end_us or state.pause_end_us > now_us then
    stored = struct.pack(
      FULL,
      state.end_us,
      state.pending,
      state.pending_end_us,
      state.suspected,
      state.grace_end_us,
      state.earlier,
      state.history_end_us
    )
    if state.pause_end_us > now_us then
      stored = stored .. struct.pack(BAN, state.pause_end_us)
    end
  end
  redis.call('SET', state.key, stored, 'PXAT', shared.expiry(end_us - now_us))
end

return {
  load = load,
  save = save,
  strike = strike,
  pause = pause,
  add_pending = add_pending,
  confirm = confirm,
  abandon = abandon,
}
