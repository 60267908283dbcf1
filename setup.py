from setuptools import find_packages, setup

setup(
    name="viewgraph",
    version="0.1.0",
    description="From which side was each photo taken? View graphs of unlabelled photos, on Spark.",
    python_requires=">=3.14",  # pycolmap has no build for 3.15 yet
    packages=find_packages(include=["viewgraph*"]),
    package_data={
        "viewgraph": ["py.typed", "*.pyi", "report/templates/*", "*/*.safetensors", "*/*.webp", "cli/*.properties"]
    },
    entry_points={
        "console_scripts": ["viewgraph = viewgraph.cli.main:main", "viewgraph-submit = viewgraph.cli.submit:main"]
    },
    # The tests run on requirements.lock, and scripts/check-install.sh runs the main jobs on these lower bounds.
    install_requires=[
        # The GraphFrames JARs in viewgraph/storage/downloads.py are built for these two.
        "pyspark>=4.3,<4.4",
        "graphframes-py==0.12.3",
        "av>=19.2,<20",
        "botocore>=1.45,<2",
        "deltalake>=1.8,<2",
        "faiss-cpu>=1.16,<2",
        "filelock>=4.7,<5",
        "fsspec>=2027.1",
        "httpx>=0.29,<1",
        "huggingface-hub>=2.10,<3",
        "imagecodecs>=2027.1",
        "jinja2>=3.1.6,<4",
        "lazy-loader>=0.6,<1",
        "loky>=3.5,<4",
        "matplotlib>=3.11,<4",
        "nncf>=3.5,<4",
        "numpy>=2.5,<3",
        "opencv-python-headless>=5.1,<6",
        "openvino>=2026.5,<2027",
        "packaging>=26",
        "pandas>=2.3.3,<3",  # PySpark 4.3 warns that it does not fully support pandas 3
        "pillow>=13.1,<14",
        "pillow-heif>=1.10,<2",
        "platformdirs>=4.16,<5",
        "pooch>=1.9,<2",
        "psutil>=7.2,<8",
        "pyarrow>=25,<28",
        "pycolmap>=4.2,<5; sys_platform != 'linux' or platform_machine == 'x86_64'",  # no wheel for Linux on ARM
        "pydantic>=2.14,<3",
        "s3fs>=2027.1",
        "safetensors>=0.8,<1",
        "scipy>=1.18,<2",
        "tenacity>=9.3,<10",
        "threadpoolctl>=3.8,<4",
        "timm>=1.1,<2",
        "torch>=2.16,<2.17",
        "torchvision>=0.29,<1",
        "tqdm>=4.67,<5",
        "transformers[sentencepiece]>=5.27,<6",
        "universal-pathlib>=0.3.11,<0.4",
    ],
    extras_require={
        "connect": ["pyspark[connect]"],
        "dev": [
            *("hypothesis", "import-linter", "mypy", "playwright", "pyspark[connect]"),
            *("pytest", "pytest-xdist", "ruff", "scikit-learn"),
        ],
        "peer": ["daft>=0.7.26,<0.8"],
    },
)
