yoke_test(images_test USES yoke_images)
