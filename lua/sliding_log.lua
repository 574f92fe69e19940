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
local unpack_list = unpack
local call, pack, unpack = redis.call, struct.pack, struct.unpack
local ENTRY = '<I7I7' -- time, running total
local SUMMARY = '<I7I7I7I6I4' -- time, clock skew, running total, used, entries
local WRAP = 2 ^ 52 -- running totals wrap, since a busy key never expires
local MAX_REWRITTEN = 1000 -- a refund further back than this forgets the oldest units instead

local function prepare(limit)
  -- Older attempts can change no verdict, and a flood must not grow the list.
  -- Beneath an override, it also keeps what a later override or a refund may need.
  limit.denied_cap = limit.follows and 2 * unpack('<d', limit.packed, limit.rest) or limit.count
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
  state.exists = summary
  if not summary then
    state.now_us, state.skew_us, state.total, state.last, state.stored = now_us, 0, 0, -1, 0
    return
  end
  local written_us, skew_us, total, used, length = unpack(SUMMARY, summary)
  state.total, state.last, state.stored = total, length - 1, length
  shared.resume_clock(state, now_us, written_us, skew_us)
  if written_us == state.now_us then
    entry(state, state.last)
  end
  state.first = search(state, is_after, state.now_us - limit.period_us)
  if state.first <= state.last then
    state.used = math.min(used, since(state, state.first))
  end
end

-- Entries from index `stored` on are not in Redis yet.
local function keep(state, cost)
  if cost == 0 then
    return
  end
  -- Only a known entry can be of this instant.
  local newest = state.last >= state.first and state.entries[state.last]
  if not newest or newest[1] < state.now_us then
    state.last = state.last + 1
    state.entries[state.last] = { state.now_us, state.total }
  end
  local units = math.min(since(state, state.last) + cost, state.used)
  state.total = (state.entries[state.last][2] + units) % WRAP
end

-- A log is exact under any period, so whatever more it shows beneath is use that the layer missed.
local function inherit(state, view)
  local missed = view.used - state.used
  if missed > 0 then
    state.used, state.dirty = view.used, true
    keep(state, missed)
  end
end

-- Takes from the entry of `taken_us`, which shifts the running totals of all later ones.
local function refund(state, amount, taken_us)
  if not taken_us then
    return amount
  end
  local index, last = search(state, is_after, taken_us + state.skew_us) - 1, state.last
  if index < state.first then
    return 0
  end
  local counted = math.min(since(state, index), state.used)
  local units = counted - (index < last and since(state, index + 1) or 0)
  amount = math.max(math.min(amount, units), 0)
  if amount == 0 or last - index > MAX_REWRITTEN then
    return amount
  end

  local entries = state.entries
  if index < state.stored then
    for i, packed in ipairs(call('LRANGE', state.key, integer(index), integer(state.stored - 1))) do
      entries[index + i - 1] = { unpack(ENTRY, packed) }
    end
    state.stored = index
  end
  local gap = amount == since(state, index) - (counted - units) and 1 or 0 -- 1 if it is now empty
  for i = index + 1, last do
    entries[i - gap] = { entries[i][1], (entries[i][2] - amount) % WRAP }
  end
  state.total, state.last = (state.total - amount) % WRAP, last - gap
  return amount
end

local function wait(state, level)
  if state.used <= level then
    return 0
  end
  local index = level == 0 and state.last or search(state, is_within, level) - 1
  return entry(state, index)[1] + state.limit.period_us - state.now_us
end

local function save(state)
  local key, last, stored = state.key, state.last, state.stored
  local first = search(state, is_within, state.used - 1) - 1
  local expiry = shared.expiry(wait(state, 0))
  local items = {}
  for index = math.max(first, stored), last do
    items[#items + 1] = pack(ENTRY, state.entries[index][1], state.entries[index][2])
  end
  items[#items + 1] = pack(SUMMARY, state.now_us, state.skew_us, state.total, state.used, last - first + 1)
  if first < stored then
    call('LTRIM', key, integer(first), integer(stored - 1))
  end
  call('RPUSH', key, unpack_list(items))
  if first >= stored and state.exists then
    -- Not by deleting the key first: in a slot that is migrating, it could not be made again.
    call('LTRIM', key, integer(-#items), '-1')
  end
  call('PEXPIREAT', key, expiry)
end

return { prepare = prepare, load = load, inherit = inherit, keep = keep, refund = refund, wait = wait, save = save }
