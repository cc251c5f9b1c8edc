yoke_test(worker_test USES yoke_worker yoke_test_models)
