yoke_test(cluster_test USES yoke_cluster)
