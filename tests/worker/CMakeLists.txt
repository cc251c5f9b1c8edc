yoke_test(worker_test USES yoke_worker yoke_plan yoke_test_models)
