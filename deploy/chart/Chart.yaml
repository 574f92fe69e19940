apiVersion: v2
name: ratekeeper
description: One exact rate limit across all your gateways and application servers
type: application
version: 0.2.0-dev0
appVersion: 0.2.0.dev0
kubeVersion: ">=1.25.0-0"
