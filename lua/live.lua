-- The start of the script that serves requests. It decides them at Redis's own time.
--
-- KEYS, ARGV[1]  the driver's keys and requests. Plans and notes follow in ARGV
-- Reply          the driver's, and then the time as one more outcome

local driver, sources = ...
local time = redis.call('TIME')
local now_us = time[1] * 1000000 + time[2]
return driver(sources, { shared = sources('shared')(now_us) }, KEYS, ARGV[1], now_us) .. struct.pack('<i8i8i8i8i8', now_us, 0, 0, 0, 0)
