# The server's pod again, as a joining host: it has no API, so no probes.
resources: [../../base]
nameSuffix: -member
replicas:
  - {name: yoke, count: 1} # One fewer than --hosts.
patches:
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: Service
      metadata:
        name: yoke
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: yoke
        labels: {yoke/member: "true"}
      spec:
        selector:
          matchLabels: {app.kubernetes.io/component: member}
        template:
          metadata:
            labels: {app.kubernetes.io/component: member}
          spec:
            containers:
              - name: yoke
                args: [join, "yoke-cluster:50050", --cluster-key-file, /run/secrets/yoke/cluster-key]
                ports: null
                readinessProbe: null
                livenessProbe: null
                # The server needs its members for as long as it drains.
                lifecycle:
                  preStop:
                    sleep: {seconds: 110}
