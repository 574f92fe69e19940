"""Gets the rules from a control plane such as Envoy Gateway's, by xDS."""
