//! Generates the protocol's Rust code with protox, so that no `protoc` is needed.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=rowferry");
    let files = ["agent", "coordinator", "segment"].map(|name| format!("rowferry/v1/{name}.proto"));
    tonic_prost_build::configure().bytes(".").btree_map(".").compile_fds(protox::compile(files, ["."])?)?;
    Ok(())
}
