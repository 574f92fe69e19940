-- Returns a function that loads each other file when it is first needed. Redis keeps nothing from
-- one call to the next, so a call pays for every file that it loads.
--
-- A file gets the helpers of shared.lua, and that function. An algorithm's name is its letter.

local sources, expiry_base_us = ...
local shared, loaded = sources.shared(expiry_base_us), {}

local function module(name)
  loaded[name] = loaded[name] or sources[name](shared, module)
  return loaded[name]
end

return module
