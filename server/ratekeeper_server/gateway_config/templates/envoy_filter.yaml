apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: $name
  namespace: $namespace
spec:
  workloadSelector:
    labels:
      $labels
  configPatches:
    # The cluster is our own, because Istio's for a headless Service cannot be called by a filter.
    - applyTo: CLUSTER
      match: {context: $context}
      patch:
        operation: ADD
        value:
          $cluster
    $listener_patches
