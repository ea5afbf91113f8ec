# Anyone who can connect to a Dask scheduler or worker can run code on it, so only the job's own pods may.
# The operator may reach only the scheduler's HTTP port, through which it scales down.
# This takes effect only where the cluster's network plugin enforces policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: eadrm-fit
spec:
  podSelector:
    matchLabels:
      dask.org/cluster-name: eadrm-fit
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              dask.org/cluster-name: eadrm-fit
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: dask-operator # the namespace in which the operator is installed
          podSelector:
            matchLabels:
              app.kubernetes.io/name: dask-kubernetes-operator
      ports:
        - { protocol: TCP, port: 8787 }
