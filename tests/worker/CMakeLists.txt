yoke_test(worker_test USES yoke_worker yoke_plan yoke_test_models)
if(YOKE_CUDA)
  target_link_libraries(worker_test PRIVATE yoke_stand_in_card)
endif()
