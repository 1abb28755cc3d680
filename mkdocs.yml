site_name: cump
theme: readthedocs
hooks: [.ci/manual.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
