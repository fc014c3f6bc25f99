//! Writes OCI images with one layer, as an archive that `ctr`, `skopeo` and `podman` read.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::archive;
use crate::architecture::Architecture;

pub struct Image<'a> {
    pub architecture: Architecture,
    pub root: &'a Path,
    pub entrypoint: &'a [&'a str],
    pub arguments: &'a [&'a str],
}

/// Writes an archive in which `tag` names the only image, or an index of several images.
pub fn write(images: &[Image], tag: &str, file: &Path) -> Result<()> {
    let layout = Layout(tempfile::tempdir()?);
    let mut manifests: Vec<_> =
        images.iter().map(|image| layout.store_image(image)).collect::<Result<_>>()?;
    let mut tagged = if manifests.len() == 1 {
        manifests.remove(0)
    } else {
        layout.store_json(&index(&manifests), "index.v1+json")?
    };
    // The reference is only a tag. The user chooses the repository when pushing or importing the image.
    tagged["annotations"] = json!({ "org.opencontainers.image.ref.name": tag });
    let folder = layout.0.path();
    fs::write(folder.join("index.json"), index(&[tagged]).to_string())?;
    fs::write(folder.join("oci-layout"), json!({ "imageLayoutVersion": "1.0.0" }).to_string())?;
    archive::pack(folder, file)
}

fn index(manifests: &[Value]) -> Value {
    json!({ "schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json", "manifests": manifests })
}

/// A folder in the OCI image layout. Each method stores a blob and returns its descriptor.
struct Layout(TempDir);

impl Layout {
    fn store_image(&self, image: &Image) -> Result<Value> {
        let draft = self.0.path().join("draft");
        archive::pack(image.root, &draft)?;
        let uncompressed_digest = format!("sha256:{}", archive::sha256(&draft)?);
        archive::compress(&draft)?;
        let layer = self.store_file(&draft.with_extension("gz"), "layer.v1.tar+gzip")?;
        let architecture = image.architecture.to_string();
        let config = json!({
            "architecture": architecture,
            "os": "linux",
            "config": { "Entrypoint": image.entrypoint, "Cmd": image.arguments, "Env": ["PATH=/usr/local/bin:/bin"] },
            "rootfs": { "type": "layers", "diff_ids": [uncompressed_digest] },
        });
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": self.store_json(&config, "config.v1+json")?,
            "layers": [layer],
        });
        let mut descriptor = self.store_json(&manifest, "manifest.v1+json")?;
        descriptor["platform"] = json!({ "architecture": architecture, "os": "linux" });
        Ok(descriptor)
    }

    fn store_json(&self, json: &Value, kind: &str) -> Result<Value> {
        let draft = self.0.path().join("draft");
        fs::write(&draft, json.to_string())?;
        self.store_file(&draft, kind)
    }

    fn store_file(&self, file: &Path, kind: &str) -> Result<Value> {
        let digest = archive::sha256(file)?;
        let size = file.metadata()?.len();
        let blobs = self.0.path().join("blobs/sha256");
        fs::create_dir_all(&blobs)?;
        fs::rename(file, blobs.join(&digest))?;
        let kind = format!("application/vnd.oci.image.{kind}");
        Ok(json!({ "mediaType": kind, "digest": format!("sha256:{digest}"), "size": size }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::{self, Run};

    #[test]
    fn one_tag_leads_to_the_image_of_each_architecture() {
        let root = tempfile::tempdir().unwrap();
        fs::write(root.path().join("program"), "").unwrap();
        let images = [Architecture::Amd64, Architecture::Arm64].map(|architecture| Image {
            architecture,
            root: root.path(),
            entrypoint: &[],
            arguments: &[],
        });
        let file = tempfile::NamedTempFile::new().unwrap();
        write(&images, "1.2.3", file.path()).unwrap();

        let read = |name: &str| -> Value {
            let text = process::command("tar").arg("-xOf").arg(file.path()).arg(name).read().unwrap();
            serde_json::from_str(&text).unwrap()
        };
        let blob = |of: &Value| read(&format!("blobs/{}", of["digest"].as_str().unwrap().replace(':', "/")));
        let tagged = read("index.json")["manifests"].clone();
        assert_eq!(tagged.as_array().unwrap().len(), 1);
        assert_eq!(tagged[0]["annotations"]["org.opencontainers.image.ref.name"], "1.2.3");
        for (position, name) in ["amd64", "arm64"].into_iter().enumerate() {
            let descriptor = &blob(&tagged[0])["manifests"][position];
            assert_eq!(descriptor["platform"]["architecture"], name);
            assert_eq!(blob(&blob(descriptor)["config"])["architecture"], name);
        }
    }
}
