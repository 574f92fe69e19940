- metadata:
    descriptor_key: ratekeeper.status
    metadata_key: {key: ratekeeper, path: [{key: status}]}
    default_value: "499" # The client left before there was a response.
- metadata:
    descriptor_key: ratekeeper.cost
    metadata_key: {key: ratekeeper, path: [{key: cost}]}
    skip_if_absent: true
