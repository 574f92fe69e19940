-- Sliding window: a sliding log in constant memory.
--
-- The period is cut into 32 parts, and all that is spent within one part counts as spent with the
-- last of it. So no span of `period_us` ever admits more than `count`, and nothing is held for
-- more than 1/32 of the period too long.
--
-- Stored: a string of the clock skew, then (time, units) for each part in use, oldest first.
-- One more byte marks parts that were kept beneath an override.
-- Expires: one period after the newest part.

local shared = ...
local call, pack, unpack_fields, rep = redis.call, struct.pack, struct.unpack, string.rep
local PARTS, FOLLOWS = 32, 'f'
local HEAD, PART, HEAD_SIZE, PART_SIZE = '<I7', 'I7I6', 7, 13

local function prepare(limit)
  limit.part_us = math.ceil(limit.period_us / PARTS)
end

-- `parts` is the stored numbers in a row. Those from `first` to `last` are in use.
local function load(state, limit, stored, now_us)
  if not stored then
    state.parts, state.first, state.last, state.now_us, state.skew_us = { 0, 0, 0 }, 2, 1, now_us, 0
    return
  end
  local parts = { unpack_fields(HEAD .. rep(PART, (#stored - HEAD_SIZE) / PART_SIZE), stored) }
  local first, last, used = 2, #parts - 1, 0
  shared.resume_clock(state, now_us, parts[last - 1], parts[1])
  while first < last and parts[first] + limit.period_us <= state.now_us do
    first = first + 2
  end
  for i = first + 1, last, 2 do
    used = used + parts[i]
  end
  state.parts, state.first, state.last, state.used = parts, first, last, used
end

local function keep(state, cost)
  local parts, last, now_us = state.parts, state.last, state.now_us
  if cost == 0 then
    return
  elseif last < state.first or parts[last - 1] < now_us - now_us % state.limit.part_us then
    last = last + 2
    parts[last - 1], parts[last], state.last = now_us, cost, last
  else
    parts[last - 1], parts[last] = now_us, parts[last] + cost
  end
end

-- Parts that were last saved on their own may have use that the layer missed. Those kept beneath
-- it have none, and are too coarse for a shorter period.
local function inherit(state, view, lower)
  local missed = view.used - state.used
  if missed > 0 and (#lower.stored - HEAD_SIZE) % PART_SIZE == 0 then
    state.used, state.dirty, lower.dirty = view.used, true, true
    keep(state, missed)
  end
end

-- Takes from the part that was charged at `taken_us`, or else from the oldest, the safe end.
local function refund(state, amount, taken_us)
  local parts, left, kept = state.parts, amount, state.first - 1
  local part_us, from_us = state.limit.part_us, taken_us and taken_us + state.skew_us
  for i = state.first, state.last, 2 do
    local time_us, units = parts[i], parts[i + 1]
    if not from_us or (time_us >= from_us and time_us - time_us % part_us <= from_us) then
      local part = math.min(units, left)
      units, left = units - part, left - part
    end
    if units > 0 then
      kept = kept + 2
      parts[kept - 1], parts[kept] = time_us, units
    end
  end
  state.last = kept
  return amount - left
end

local function wait(state, level)
  local excess, parts, i = state.used - level, state.parts, state.first
  if excess <= 0 then
    return 0
  elseif level == 0 then
    i = state.last - 1
  else
    while excess > parts[i + 1] do
      excess, i = excess - parts[i + 1], i + 2
    end
  end
  return parts[i] + state.limit.period_us - state.now_us
end

local function save(state)
  local first, last = state.first, state.last
  local stored = pack(HEAD .. rep(PART, (last - first + 1) / 2), state.skew_us, unpack(state.parts, first, last))
  call('SET', state.key, state.limit.follows and stored .. FOLLOWS or stored, 'PXAT', shared.expiry(wait(state, 0)))
end

return { prepare = prepare, load = load, inherit = inherit, keep = keep, refund = refund, wait = wait, save = save }
