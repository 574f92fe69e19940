-- Helpers that every other file is given. Times are whole microseconds.
-- Lua's numbers are doubles, so whole numbers are exact only below 2^53.

local format, ceil = string.format, math.ceil
local expiry_base_us = ...

-- The quotient and remainder of (a * b) / divisor, exact even where a * b is not.
local function multiply_divide(a, b, divisor)
  local product = a * b
  if product < 2 ^ 52 then
    local remainder = product % divisor
    return (product - remainder) / divisor, remainder
  end
  -- Long multiplication over the bits of a, reducing as it goes.
  local quotient, remainder = 0, 0
  local step_remainder = b % divisor
  local step_quotient = (b - step_remainder) / divisor
  while a > 0 do
    if a % 2 == 1 then
      a = a - 1
      quotient, remainder = quotient + step_quotient, remainder + step_remainder
      if remainder >= divisor then
        quotient, remainder = quotient + 1, remainder - divisor
      end
    end
    a, step_quotient, step_remainder = a / 2, step_quotient * 2, step_remainder * 2
    if step_remainder >= divisor then
      step_quotient, step_remainder = step_quotient + 1, step_remainder - divisor
    end
  end
  return quotient, remainder
end

-- Gives a key with many timestamps a clock of its own, `skew_us` ahead of Redis's. When Redis's
-- steps back, the skew grows, so the key's time neither repeats nor stands still.
local function resume_clock(state, now_us, written_us, skew_us)
  if now_us + skew_us < written_us then
    skew_us = written_us - now_us
    state.dirty = true
  end
  state.now_us, state.skew_us = now_us + skew_us, skew_us
end

-- Redis 7.2.0 to 7.2.4 pass round numbers to commands as 1e+8, which is not an integer.
local function integer(number)
  return format('%d', number)
end

-- Keys of one batch mostly share a lifetime, and formatting is slow.
local expiries = {}

-- The Unix time, in milliseconds, at which a key that matters for this long may go.
local function expiry(duration_us)
  local text = expiries[duration_us]
  if not text then
    text = format('%d', ceil((expiry_base_us + duration_us) / 1000))
    expiries[duration_us] = text
  end
  return text
end

return {
  multiply_divide = multiply_divide,
  resume_clock = resume_clock,
  integer = integer,
  expiry = expiry,
}
