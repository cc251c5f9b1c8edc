yoke_test(service_test USES yoke_service)
