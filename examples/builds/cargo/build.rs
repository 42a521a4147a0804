fn main() {
    sfi_build::Sandbox::new("z").library("z").header("zlib.h").build();
}
