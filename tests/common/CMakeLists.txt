# Writes model files and plans, for these tests and the worker's.
yoke_library(yoke_test_models FOLDERS models USES yoke_model yoke_test_support)

yoke_test(common_test USES yoke_test_models)
