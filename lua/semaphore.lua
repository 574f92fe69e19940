-- Semaphore: at most `size` slots held at once, each under a lease that runs out.
--
-- Stored: a sorted set of leases, scored by their end. A lease's name starts with the number of
-- slots that it holds. A summary, scored 0, has the time, the clock skew and the sum.
-- Note: the lease's length, then its name.
-- Expires: with the last lease.

local shared = ...
local call, pack, unpack = redis.call, struct.pack, struct.unpack
local SUMMARY = '<I7I7I6'

-- These bound the work for one key. Past them, slots free up over the next few calls, and the
-- reported wait is that for the last lease.
local MAX_REAPED, MAX_SEARCHED = '1000', '64'

local function slots(name)
  return (unpack('<I6', name))
end

local function reap(state)
  local ended = call('ZRANGEBYSCORE', state.key, '1', state.now_us, 'LIMIT', '0', MAX_REAPED)
  for i = 1, #ended do
    state.used = state.used - slots(ended[i])
  end
  call('ZREMRANGEBYRANK', state.key, '1', #ended)
  state.dirty = true
end

local function load(state, _, _, now_us)
  local head = call('ZRANGE', state.key, '0', '1', 'WITHSCORES')
  state.summary, state.soonest = head[1], nil
  if not state.summary then
    state.now_us, state.skew_us, state.last_end_us = now_us, 0, 0
    return
  end
  local written_us, skew_us, used = unpack(SUMMARY, state.summary)
  state.used, state.last_end_us = used, nil
  shared.resume_clock(state, now_us, written_us, skew_us)
  if tonumber(head[4]) <= state.now_us then
    reap(state)
  end
end

local function read_note(state, note)
  return string.sub(note, 7), state.now_us + unpack('<I6', note) * 1000
end

local function keep(state, _, note)
  local name, end_us = read_note(state, note)
  call('ZADD', state.key, end_us, name)
  state.soonest = nil
  state.last_end_us = state.last_end_us and math.max(state.last_end_us, end_us)
end

local function changed(state)
  state.dirty, state.soonest, state.last_end_us = true, nil, nil
  return true
end

local function release(state, note)
  local name = read_note(state, note)
  if call('ZREM', state.key, name) == 0 then
    -- Standbys cannot hear of each other. Each frees a slot of its own for a release that belongs
    -- to another, so that together they hold about as many as are in use.
    name = state.limit.on_standby and call('ZRANGE', state.key, '1', '1')[1]
    if not name then
      return false
    end
    call('ZREM', state.key, name)
  end
  state.used = state.used - slots(name)
  return changed(state)
end

local function renew(state, note)
  local name, end_us = read_note(state, note)
  if not call('ZSCORE', state.key, name) then
    return state.limit.on_standby -- Another standby may hold it.
  end
  call('ZADD', state.key, end_us, name)
  return changed(state)
end

-- Assumes that no holder releases or renews.
local function wait(state, level)
  local excess = state.used - level
  if excess <= 0 then
    return 0
  end
  local end_us
  if level > 0 then
    state.soonest = state.soonest
      or call('ZRANGEBYSCORE', state.key, '1', '+inf', 'WITHSCORES', 'LIMIT', '0', MAX_SEARCHED)
    local leases = state.soonest
    for i = 1, #leases, 2 do
      excess = excess - slots(leases[i])
      if excess <= 0 then
        end_us = tonumber(leases[i + 1])
        break
      end
    end
  end
  if not end_us then
    end_us = state.last_end_us or tonumber(call('ZRANGE', state.key, '-1', '-1', 'WITHSCORES')[2])
    state.last_end_us = end_us
  end
  return math.max(end_us - state.now_us, 1)
end

local function save(state)
  local key = state.key
  if state.summary then
    call('ZREM', key, state.summary)
  end
  call('ZADD', key, '0', pack(SUMMARY, state.now_us, state.skew_us, state.used))
  call('PEXPIREAT', key, shared.expiry(wait(state, 0)))
end

return { load = load, keep = keep, release = release, renew = renew, wait = wait, save = save, has_note = true }
