yoke_test(plan_test USES yoke_plan)
