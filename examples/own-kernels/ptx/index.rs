// Written by `cargo ferrokern-ptx`, for `include_ptx!`.
(
    &[
        ("row_norm", include_bytes!("row_norm.ptx.xz")),
        ("scaled_leaky_relu_gemv", include_bytes!("scaled_leaky_relu_gemv.ptx.xz")),
        ("scaled_leaky_relu_sm80_m128", include_bytes!("scaled_leaky_relu_sm80_m128.ptx.xz")),
        ("scaled_leaky_relu_sm80_m16", include_bytes!("scaled_leaky_relu_sm80_m16.ptx.xz")),
        ("scaled_leaky_relu_sm80_m64", include_bytes!("scaled_leaky_relu_sm80_m64.ptx.xz")),
        ("scaled_leaky_relu_sm90_m128", include_bytes!("scaled_leaky_relu_sm90_m128.ptx.xz")),
        ("scaled_leaky_relu_sm90_m64", include_bytes!("scaled_leaky_relu_sm90_m64.ptx.xz")),
        ("scaled_leaky_relu_split_k_reduce", include_bytes!("scaled_leaky_relu_split_k_reduce.ptx.xz")),
        ("squared_relu", include_bytes!("squared_relu.ptx.xz")),
    ],
    &[
        ("src/lib.rs", include_bytes!("../src/lib.rs"), 0x2407b9d702bf59b9),
        ("src/row_norm.rs", include_bytes!("../src/row_norm.rs"), 0x4220ac8efe2e79ab),
        ("src/scaled_leaky_relu.rs", include_bytes!("../src/scaled_leaky_relu.rs"), 0xdb15ebfd46d48a9f),
        ("src/squared_relu.rs", include_bytes!("../src/squared_relu.rs"), 0x1ac9c1ab5b2f68e2),
    ],
    Some(17278877850798782196),
)
