// Written by `cargo ferrokern-ptx`, for `include_ptx!`.
(
    &[
        ("row_norm", include_bytes!("row_norm.ptx.xz")),
        ("squared_relu", include_bytes!("squared_relu.ptx.xz")),
    ],
    &[
        ("src/lib.rs", include_bytes!("../src/lib.rs"), 0x05e4ba7935b5083d),
        ("src/row_norm.rs", include_bytes!("../src/row_norm.rs"), 0x4220ac8efe2e79ab),
        ("src/squared_relu.rs", include_bytes!("../src/squared_relu.rs"), 0x1ac9c1ab5b2f68e2),
    ],
)
