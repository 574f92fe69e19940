# Traefik in front of an application on port 9000. It asks Ratekeeper, on 8080, about every request.
#   traefik --entrypoints.web.address=127.0.0.1:10000 --providers.file.filename=dynamic.yaml
# Traefik always fails closed.
http:
  routers:
    shop:
      rule: PathPrefix(`/`)
      middlewares: [ratekeeper, hide-cost]
      service: app
  middlewares:
    ratekeeper:
      forwardAuth:
        address: http://127.0.0.1:8080/check/shop
        trustForwardHeader: false
        preserveLocationHeader: true
    hide-cost: # Traefik cannot report this header, and the end user must not see it.
      headers:
        customResponseHeaders: {Ratekeeper-Cost: ""}
  services:
    app:
      loadBalancer:
        servers: [{url: "http://127.0.0.1:9000"}]
