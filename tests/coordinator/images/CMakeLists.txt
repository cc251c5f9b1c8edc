yoke_test(images_test USES yoke_images)
target_include_directories(images_test SYSTEM PRIVATE ${STB_INCLUDE_DIR})
