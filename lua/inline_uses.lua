-- Notes the inline limits that applications have brought, for operators. It is a script of its own,
-- and no part of a decision.
--
-- A use that has been seen only once is kept apart, so that a flood of generated names pushes out
-- only its like. Each set drops its least recently seen, so a limit that is in use always returns.
--
-- KEYS     the sorted sets of uses seen once, and of those seen again; a score is Unix seconds
-- ARGV     the most that each of them holds; the seconds for which a use is kept; the number of
--          first sightings; those; and then the repeats
-- Expires: that long after the last write.

local once, again = KEYS[1], KEYS[2]
local kept_s, last_first = tonumber(ARGV[3]), 4 + tonumber(ARGV[4])
local now_s = tonumber(redis.call('TIME')[1])
for i = 5, #ARGV do
  local use = ARGV[i]
  local is_known = redis.call('ZREM', once, use) == 1 or i > last_first or redis.call('ZSCORE', again, use)
  redis.call('ZADD', is_known and again or once, now_s, use)
end
for i, key in ipairs(KEYS) do
  redis.call('ZREMRANGEBYRANK', key, 0, -1 - tonumber(ARGV[i]))
  local ended = #redis.call('ZRANGEBYSCORE', key, '-inf', now_s - kept_s)
  if ended > 0 then
    redis.call('ZREMRANGEBYRANK', key, 0, ended - 1)
  end
  redis.call('PEXPIREAT', key, string.format('%d', (now_s + kept_s) * 1000))
end
