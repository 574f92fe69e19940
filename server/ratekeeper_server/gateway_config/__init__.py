"""Writes the configuration that a domain's rules need of Envoy or Istio."""
