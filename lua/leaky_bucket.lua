-- Leaky bucket: a token bucket whose requests wait until those ahead of them have drained.
-- Its size is the number that may wait, plus the one that goes at once.
--
-- Note: the longest delay that the caller can take.

local _, module = ...
local bucket = module('t')

-- The delay behind `ahead` more units, and by how much that is too long.
local function delay(state, ahead, note)
  local delay_us = bucket.wait(state, -ahead)
  return delay_us, delay_us - struct.unpack('<d', note)
end

return setmetatable({ delay = delay, has_note = true }, { __index = bucket })
