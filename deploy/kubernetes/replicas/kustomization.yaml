# Several independent servers behind one Service.
resources: [../base, disruption-budget.yaml]
replicas:
  - {name: yoke, count: 3}
patches:
  # A conversation's prefix cache and stored responses are on one replica, so its client stays there.
  - patch: |
      apiVersion: v1
      kind: Service
      metadata:
        name: yoke
      spec:
        sessionAffinity: ClientIP
        sessionAffinityConfig:
          clientIP: {timeoutSeconds: 86400}
