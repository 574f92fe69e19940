transport_socket:
  name: envoy.transport_sockets.tls
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
    $sni
    common_tls_context:
      alpn_protocols: [h2]
      tls_params: {tls_maximum_protocol_version: TLSv1_3}
      $certificate
      validation_context:
        trusted_ca: {filename: $ca}
        match_typed_subject_alt_names:
          $names
