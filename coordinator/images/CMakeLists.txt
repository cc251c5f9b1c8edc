pkg_check_modules(IMAGE_LIBRARIES REQUIRED IMPORTED_TARGET libcrypto libexif libjpeg spng)

yoke_library(yoke_images FOLDERS . USES yoke_base PkgConfig::IMAGE_LIBRARIES)
