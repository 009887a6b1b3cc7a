# Published accuracies in percent, by protocol. A run is compared with the first entry that has no
# `when` or matches one of its settings, and `of` describes that entry's source or configuration.
# Architectures from a paper are compared with that paper's results. Ensembles and experiment=best
# have no paper, so they are compared with the highest published result that we know of.
soc:
  - {accuracy: 99.6, of: best known, when: &best {model.head_dilation: 2, model.name: ensemble}}
  - {accuracy: 99.13, of: multi-task paper}
eoc_d:
  - {accuracy: 94, of: "multi-task paper, a lower bound"}
eoc_d_same_serial:
  - {accuracy: 99.5, of: "SSF-Net, serial not stated", when: *best}
eoc_d_30_three:
  - {accuracy: 98.9, of: Liang et al. 2020, when: *best}
eoc_d_45_three:
  - {accuracy: 79.3, of: "PML, in Liang et al. 2020", when: *best}
eoc_c:
  - {accuracy: 98.60, of: best known, when: *best}
  - {accuracy: 98.36, of: multi-task paper}
eoc_v:
  - {accuracy: 99.41, of: best known, when: *best}
  - {accuracy: 99.21, of: multi-task paper}
soc_variants:
  - {accuracy: 91.72, of: dilation 1, when: {model.dilation: 1}}
  - {accuracy: 95.56, of: dilation 2, when: {model.dilation: 2}}
  - {accuracy: 88.63, of: dilation 6, when: {model.dilation: 6}}
  - {accuracy: 94.28, of: 0 modules, when: {model.modules: 0}}
  - {accuracy: 96.31, of: 2 modules, when: {model.modules: 2}}
  - {accuracy: 95.59, of: 3 modules, when: {model.modules: 3}}
  - {accuracy: 95.94, of: concatenate, when: {model.merge: concatenate}}
  - {accuracy: 96.32, of: add, when: {model.merge: add}}
  - {accuracy: 93.35, of: multiply, when: {model.merge: multiply}}
  - {accuracy: 95.32, of: average, when: {model.merge: average}}
  - {accuracy: 93.41, of: minimum, when: {model.merge: minimum}}
  - {accuracy: 89.60, of: no batch norm, when: {model.batch_norm: false}}
  - {accuracy: 87.96, of: LeNet, when: {model.name: lenet}}
  - {accuracy: 93.40, of: AlexNet, when: {model.name: alexnet}}
  - {accuracy: 90.15, of: VGG16, when: {model.name: vgg16}}
  - {accuracy: 89.59, of: ResNet50, when: {model.name: resnet50}}
  - {accuracy: 91.96, of: MobileNet, when: {model.name: mobilenet}}
  - {accuracy: 97.97, of: TAI-SARNET}
