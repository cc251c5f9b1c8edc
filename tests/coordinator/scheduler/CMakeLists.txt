yoke_test(scheduler_test USES yoke_scheduler)
