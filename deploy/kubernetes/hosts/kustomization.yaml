# One model on two hosts. For more, raise --hosts here and the count in members/.
resources: [../base, members, cluster.yaml]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: yoke
      spec:
        template:
          spec:
            containers:
              - name: yoke
                args: [serve, --config, /etc/yoke/yoke.conf, --hosts, "2", --cluster, "$(POD_IP):50050",
                       --cluster-key-file, /run/secrets/yoke/cluster-key]
                env:
                  - name: POD_IP
                    valueFrom: {fieldRef: {fieldPath: status.podIP}}
    target: {kind: StatefulSet, labelSelector: "!yoke/member"}
