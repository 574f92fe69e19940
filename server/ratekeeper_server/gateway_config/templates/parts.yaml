# Add these settings to your HTTP connection manager.
http_connection_manager:
  use_remote_address: true # Without this, an end user's X-Forwarded-For would be believed.
  $manager
# Put these filters just before the router, and after any that authenticate.
http_filters:
  $filters
# Add this cluster to yours.
clusters:
  $cluster
