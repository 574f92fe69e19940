-- The start of the script for `replay` and the tests. It decides requests at the times given.
--
-- KEYS, ARGV[1]  the keys and requests of several runs of the driver. Plans and notes follow in ARGV
-- The last ARGV  doubles: the time from which to count expiries; then for each run its time, and
--                where its keys and its requests end
-- Reply          the driver's replies, joined

local driver, sources = ...
local runs = ARGV[#ARGV]
local modules = { shared = sources('shared')((struct.unpack('<d', runs))) }
local replies, last_key, last_byte = {}, 0, 0
for at = 9, #runs, 24 do
  local now_us, keys_end, bytes_end = struct.unpack('<ddd', runs, at)
  local keys, requests = { unpack(KEYS, last_key + 1, keys_end) }, string.sub(ARGV[1], last_byte + 1, bytes_end)
  replies[#replies + 1] = driver(sources, modules, keys, requests, now_us)
  last_key, last_byte = keys_end, bytes_end
end
return table.concat(replies)
