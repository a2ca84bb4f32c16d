# vLLM's API key guards only some of its routes, and nothing guards its KV side channel. So only the
# cluster's own pods may reach the engines. This needs a network plugin that enforces policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: engines
spec:
  podSelector:
    matchExpressions: [{key: app, operator: In, values: [prefill, decode]}]
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions: [{key: app, operator: In, values: [front-door, prefill, decode]}]
    # Prometheus scrapes the DP proxies, whose HTTP port asks for a key.
    - ports: [{port: 10004}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: valkey
spec:
  podSelector:
    matchLabels: {app: valkey}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: front-door}
      ports: [{port: 6379}]
