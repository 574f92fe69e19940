-- Token bucket: what was used drains away at `count` per `period_us`.
--
-- Stored: a string of the time, the tokens in use (rounded up), how far the next one has drained
-- (in parts of `interval_us`), and the rate that this was measured in. Storing the use, and not
-- what is left, makes a changed limit apply to it.
-- Expires: when the bucket is full again.

local shared = ...
local multiply_divide, lifetime, MAX_WAIT_US = shared.multiply_divide, shared.lifetime, shared.MAX_WAIT_US
local call, pack, unpack = redis.call, struct.pack, struct.unpack
local STORED = '<I7I6I6I6I3'

local bucket = {}

function bucket.prepare(limit)
  -- In lowest terms, most rates stay clear of long multiplication. A rate of 0 has no room at
  -- any level, so its use may as well drain.
  local count = math.max(limit.count, 1)
  local a, b = count, limit.period_us
  while b > 0 do
    a, b = b, a % b
  end
  limit.tokens, limit.interval_us = count / a, limit.period_us / a
  limit.stamp = limit.tokens % 2 ^ 24
  -- A flood of refused attempts must not shut a caller out for months.
  limit.denied_cap = 2 * limit.size
end

function bucket.load(state, limit, stored, now_us)
  state.drained = 0
  if not stored then
    return
  end
  local written_us, used, drained, interval_us, stamp = unpack(STORED, stored)
  if interval_us ~= limit.interval_us or stamp ~= limit.stamp then
    -- The rate has changed, and with it the time at which the key may expire.
    drained = multiply_divide(drained, limit.interval_us, interval_us)
    interval_us, state.dirty = limit.interval_us, true
  end
  if now_us < written_us then
    written_us, state.dirty = now_us, true
  end
  local freed, part = multiply_divide(now_us - written_us, limit.tokens, interval_us)
  drained = drained + part
  if drained >= interval_us then
    freed, drained = freed + 1, drained - interval_us
  end
  if freed < used then
    state.used, state.drained = used - freed, drained
  end
end

function bucket.refund(state, amount)
  if amount == state.used then
    state.drained = 0
  end
  return amount
end

local function wait(state, level)
  local excess, limit = state.used - level, state.limit
  if excess <= 0 then
    return 0
  end
  local tokens, interval_us = limit.tokens, limit.interval_us
  local wait_us, part = multiply_divide(excess - 1, interval_us, tokens)
  part = part + interval_us - state.drained + tokens - 1
  wait_us = wait_us + (part - part % tokens) / tokens
  return wait_us < MAX_WAIT_US and wait_us or MAX_WAIT_US
end
bucket.wait = wait

function bucket.save(state, now_us)
  local limit = state.limit
  local stored = pack(STORED, now_us, state.used, state.drained, limit.interval_us, limit.stamp)
  call('SET', state.key, stored, 'PX', lifetime(wait(state, 0)))
end

return bucket
