apiVersion: v2
name: saltgate
description: A gateway that keeps tenants apart in vLLM's caches
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.29.0-0"  # for native sidecar containers
