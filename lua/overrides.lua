-- Changes overrides, and notes which in a stream that every instance follows. It is a script of
-- its own, and no part of a decision.
--
-- KEYS     the hash of records, the stream of changes
-- ARGV     for each change: its id, the record that it must now have (empty for any), and the new
--          record (empty to remove it)
-- Reply    the number of records changed
-- Expires: never, so that eviction of the `volatile-` kinds spares them.

local changed = {}
for i = 1, #ARGV, 3 do
  local id, expected, record = ARGV[i], ARGV[i + 1], ARGV[i + 2]
  if expected == '' or redis.call('HMGET', KEYS[1], id)[1] == expected then
    if record ~= '' then
      redis.call('HSET', KEYS[1], id, record)
      changed[#changed + 1] = id
    elseif redis.call('HDEL', KEYS[1], id) == 1 then
      changed[#changed + 1] = id
    end
  end
end
if #changed > 0 then
  redis.call('XADD', KEYS[2], 'MAXLEN', '200', '*', 'ids', table.concat(changed, ' '))
end
return #changed
