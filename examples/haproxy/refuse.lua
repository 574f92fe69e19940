-- Answers with the status, headers and body that Ratekeeper chose.
core.register_action("refuse", { "http-req" }, function(txn)
  local reply = txn:reply({ status = txn:get_var("txn.rk.status"), body = txn:get_var("txn.rk.body") })
  for name, value in txn:get_var("txn.rk.headers"):gmatch("([^:]+): ([^\n]*)\n") do
    reply:add_header(name, value)
  end
  txn:done(reply)
end)
