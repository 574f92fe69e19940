-- Token bucket: what was used drains away at `count` per `period_us`.
-- Its size with any reserve comes at `limit.rest`.
--
-- Stored: a string of the tokens in use, rounded up, and the time at which the first of them
-- began to drain, with what is left over from rounding that time. Storing the use, and not what
-- is left, makes a changed limit apply to it. A bit says whether it is a debt from a late charge.
-- One more byte marks a level that was kept beneath an override.
-- Expires: when the bucket is full again.

local shared = ...
local multiply_divide, expiry = shared.multiply_divide, shared.expiry
local call, pack, unpack = redis.call, struct.pack, struct.unpack
-- A value of up to 12 bytes takes 16 bytes less of Redis's memory.
local SHORT, LONG = '<I7I3I2', '<I7I6I6'
local FOLLOWS, FOLLOWING_SIZE = 'f', 20
local IN_DEBT = 2 ^ 52 -- added to the time, which stays below this until the year 2112
local MAX_WAIT_US = 100 * 365 * 86400 * 1e6

local function prepare(limit)
  -- In lowest terms, most rates stay clear of long multiplication. A rate of 0 has no room at
  -- any level, so its use may as well drain.
  local count = math.max(limit.count, 1)
  local a, b = count, limit.period_us
  while b > 0 do
    a, b = b, a % b
  end
  limit.tokens, limit.interval_us = count / a, limit.period_us / a
  -- Neither refused attempts nor a lowered limit may shut a caller out for months.
  limit.full_size = unpack('<d', limit.packed, limit.rest)
  limit.denied_cap = math.min(2 * math.max(limit.full_size, 1), limit.denied_cap)
end

-- `drained` is the part of the first token that has gone, in units of 1 / interval_us.
local function load(state, limit, stored, now_us)
  state.drained = 0
  if not stored then
    return
  end
  local began_us, used, left_over = unpack(#stored == 12 and SHORT or LONG, stored)
  if began_us >= IN_DEBT then
    began_us, state.was_in_debt = began_us - IN_DEBT, true
  elseif used > limit.denied_cap then
    -- The stored level may belong to a larger case, which must find it again if it returns.
    used, state.shows_less = limit.denied_cap, limit.has_cases
  end
  if now_us < began_us then
    began_us, state.dirty = now_us, true
  end
  local tokens, interval_us = limit.tokens, limit.interval_us
  local freed, drained = multiply_divide(now_us - began_us, tokens, interval_us)
  if left_over < tokens and left_over < interval_us then -- always, unless the rate has changed
    drained = drained + left_over
  end
  if drained >= interval_us then
    freed, drained = freed + 1, drained - interval_us
  end
  if freed < used then
    state.used, state.drained = used - freed, drained
  end
end

-- A level that was last saved on its own has all the use so far. After that, the layer has.
local function inherit(state, view, lower)
  if lower.stored and #lower.stored ~= FOLLOWING_SIZE then
    state.used, state.drained, state.dirty, lower.dirty = view.used, view.drained, true, true
  end
end

local function refund(state, amount, taken_us, now_us)
  if taken_us and taken_us < now_us then
    -- What must have drained since cannot be given back, or old receipts would add up to a burst.
    local limit = state.limit
    local drained = multiply_divide(now_us - taken_us, limit.tokens, limit.interval_us)
    amount = math.max(math.min(amount, limit.full_size - drained), 0)
  end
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
  local wait_us = excess * interval_us - state.drained
  if tokens > 1 then -- Most rates have a whole number of microseconds for each token.
    local part
    wait_us, part = multiply_divide(excess - 1, interval_us, tokens)
    part = part + interval_us - state.drained + tokens - 1
    wait_us = wait_us + (part - part % tokens) / tokens
  end
  return wait_us < MAX_WAIT_US and wait_us or MAX_WAIT_US
end

local function save(state, now_us)
  local used, drained, limit = state.used, state.drained, state.limit
  local left_over = drained % limit.tokens
  local began_us, stored = now_us - (drained - left_over) / limit.tokens, nil
  if used > limit.denied_cap or (limit.follows and state.was_in_debt) then
    began_us = began_us + IN_DEBT
  end
  if limit.follows then
    stored = pack(LONG, began_us, used, left_over) .. FOLLOWS
  else
    stored = pack(used < 2 ^ 24 and left_over < 2 ^ 16 and SHORT or LONG, began_us, used, left_over)
  end
  call('SET', state.key, stored, 'PXAT', expiry(wait(state, 0)))
end

return { prepare = prepare, load = load, inherit = inherit, refund = refund, wait = wait, save = save }
