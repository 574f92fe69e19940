-- Sliding log: at most `count` in any span of `period_us`, exactly.
--
-- Stored: a list with one entry for each instant at which something was spent, oldest first, and
-- a summary as the last item. An entry has its time and the running total before it, so any sum
-- is a subtraction and any question a search, whatever the costs. Redis keeps lists in blocks, and
-- so drops 100,000 entries in a few hundred steps.
-- Only the newest `used` units count. Lowering `used` thus forgets the oldest, the safe end.
-- Expires: one period after the newest entry.

local shared = ...
local integer = shared.integer
local call, pack, unpack = redis.call, struct.pack, struct.unpack
local ENTRY = '<I7I7' -- time, running total
local SUMMARY = '<I7I7I7I6I4' -- time, clock skew, running total, used, entries
local WRAP = 2 ^ 52 -- running totals wrap, since a busy key never expires

local function prepare(limit)
  -- Older attempts can change no verdict, and a flood must not grow the list.
  limit.denied_cap = limit.count
end

local function entry(state, index)
  local found = state.entries[index]
  if not found then
    found = { unpack(ENTRY, call('LINDEX', state.key, integer(index))) }
    state.entries[index] = found
  end
  return found
end

-- The units logged from this entry on.
local function since(state, index)
  return (state.total - entry(state, index)[2]) % WRAP
end

local function is_after(state, index, time_us)
  return entry(state, index)[1] > time_us
end

local function is_within(state, index, units)
  return since(state, index) <= units
end

-- The first index that passes the test, or one past the last. It is mostly near the front, so
-- the steps double from there.
local function search(state, test, bound)
  local low, high, step = state.first, state.last + 1, 1
  while low < high do
    local probe = math.min(low + step - 1, math.floor((low + high) / 2))
    if test(state, probe, bound) then
      high = probe
    else
      low, step = probe + 1, step * 2
    end
  end
  return low
end

local function load(state, limit, _, now_us)
  state.entries, state.first = {}, 0
  local summary = call('LINDEX', state.key, '-1')
  if not summary then
    state.now_us, state.skew_us, state.total, state.last, state.stored = now_us, 0, 0, -1, 0
    return
  end
  local written_us, skew_us, total, used, length = unpack(SUMMARY, summary)
  state.total, state.last, state.stored = total, length - 1, length
  shared.resume_clock(state, now_us, written_us, skew_us)
  state.first = search(state, is_after, state.now_us - limit.period_us)
  if state.first <= state.last then
    state.used = math.min(used, since(state, state.first))
  end
end

local function keep(state, cost)
  if state.last < state.stored then
    state.last = state.last + 1
    state.entries[state.last] = { state.now_us, state.total }
  end
  local units = math.min(since(state, state.last) + cost, state.used)
  state.total = (state.entries[state.last][2] + units) % WRAP
end

local function wait(state, level)
  if state.used <= level then
    return 0
  end
  local index = level == 0 and state.last or search(state, is_within, level) - 1
  return entry(state, index)[1] + state.limit.period_us - state.now_us
end

local function save(state)
  local key, last = state.key, state.last
  local first = search(state, is_within, state.used - 1) - 1
  local expiry = shared.expiry(wait(state, 0))
  local summary = pack(SUMMARY, state.now_us, state.skew_us, state.total, state.used, last - first + 1)
  if state.stored > 0 then
    call('LTRIM', key, integer(first), '-2')
  end
  if last < state.stored then
    call('RPUSH', key, summary)
  else
    local newest = state.entries[last]
    call('RPUSH', key, pack(ENTRY, newest[1], newest[2]), summary)
  end
  call('PEXPIREAT', key, expiry)
end

return { prepare = prepare, load = load, keep = keep, wait = wait, save = save }
