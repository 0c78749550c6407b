apiVersion: v2
name: leasehold
description: Leasehold's controllers and supervised pools
type: application
version: 0.1.0
appVersion: "0.1.0"
# For the `sleep` action of the controllers' preStop hook.
kubeVersion: ">=1.30.0-0"
